"""Reading the clients' tables, wherever they are, and the views that make a cohort of them."""
