"""Pure functions from expressions to steps. Nothing here touches a block."""
