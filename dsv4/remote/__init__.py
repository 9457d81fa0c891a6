"""`fire_b200_test`: runs a script or a pytest target on a GPU host, through the user's ssh and rsync."""
