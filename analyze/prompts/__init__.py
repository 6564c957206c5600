"""What each call's prompt was made of, and how it differed from the one before."""
