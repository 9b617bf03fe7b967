"""An estimate in parts: a pilot mixture shares out the rows, and each part gets its own H."""
