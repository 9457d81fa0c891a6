from dsv4.cli import app

app(prog_name="dsv4")
