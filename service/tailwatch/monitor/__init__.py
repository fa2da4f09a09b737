"""Runs the analyses over whatever has arrived since their last turn."""
