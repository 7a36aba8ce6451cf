"""Results as tables and as a chart, for the terminal and for the performance page."""
