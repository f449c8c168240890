"""What an unfinished run has done so far, so that another can finish it and repeat nothing."""
