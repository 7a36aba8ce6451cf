"""How each device makes, grows and gives up a storage's file."""
