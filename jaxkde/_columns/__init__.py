"""How a column's support shapes the kernel."""
