"""Tables and labels as users hold them, and rows in or out of memory."""
