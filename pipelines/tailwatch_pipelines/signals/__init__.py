"""Raw samples, summarised once for every analysis."""
