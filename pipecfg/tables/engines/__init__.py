"""What turns a plan into rows."""
