"""What the compiler, the checks and the runtime share. Standard library only."""
