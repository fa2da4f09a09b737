"""What is and is not measured, mapped and in time."""
