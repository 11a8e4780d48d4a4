"""The model frame at the coordinator: its census, its checks, and how it is settled."""
