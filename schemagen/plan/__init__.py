"""Works out which stored leaf becomes which wanted leaf, without touching any array."""
