"""The way in: every transport hands bytes to the same decoders and the same queue."""
