"""Does a cluster or a period meet the limits in a file?"""
