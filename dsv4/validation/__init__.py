"""The argument checks that the operations share with their references."""
