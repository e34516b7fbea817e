"""How a batch is made, and the choice between the ways."""
