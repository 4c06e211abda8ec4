import a2ad


async def shout(turn: a2ad.Turn) -> None:
    await turn.write(turn.text.upper())


if __name__ == "__main__":
    a2ad.run(shout)
