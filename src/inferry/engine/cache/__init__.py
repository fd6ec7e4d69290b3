"""The cache of keys, values and recurrent states. `manager` is the way in."""
