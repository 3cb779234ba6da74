"""From many fixes to results: the spots that sources keep to, each source's own sound, and its level."""
