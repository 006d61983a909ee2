"""How the commands read their inputs and write their outputs."""
