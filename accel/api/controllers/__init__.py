"""One Pecan controller for each noun."""
