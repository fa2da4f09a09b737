"""Is the fabric wired and set up as designed?"""
