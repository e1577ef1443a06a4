from loadtests import goodput


async def test_the_client_times_each_interactive_request(monkeypatch, capsys):
    name = "draftgate, with the SLO"
    monkeypatch.setattr(goodput, "CONTENDERS", {name: goodput.CONTENDERS[name]})
    monkeypatch.setattr(goodput, "_GRACE", 0.5)
    await goodput.compare(load=1.0, seconds=1.0)
    _, shown, interactive, *_, refused, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert (shown.strip(), int(refused)) == (name, 0) and int(interactive) > 0
