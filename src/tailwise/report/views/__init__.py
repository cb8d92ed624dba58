"""How each task's results are worded and laid out, in the report and the terminal."""
