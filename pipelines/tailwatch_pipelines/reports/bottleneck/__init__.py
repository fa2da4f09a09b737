"""Is the network the bottleneck at all?"""
