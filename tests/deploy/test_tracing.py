import socket


async def test_a_collector_that_never_answers_holds_up_no_run_and_no_stop(start_mesh, provider, monkeypatch):
    provider.by_turn("Hello.")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        mesh = await start_mesh(**provider.settings)
        assert [(await mesh.run()).output for _ in range(3)] == ["Hello."] * 3
        await mesh.stop()
