"""The SQLite database that says what a store holds. No other part of Tensorwell knows SQL."""
