"""How much to draft and to verify, decided each round from live measurements. It sees only numbers and trees."""
