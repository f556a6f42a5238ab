async def varied(sample):
    return sum(map(ord, sample.response)) % 97 / 97
