import typer

from tailwatch.cli import flags, scale_flags

app = typer.Typer()


@app.command()
def archive(data: flags.Data = None, archive: scale_flags.Archive = None, config: flags.Config = None) -> None:
    """Move a stopped service's samples and Kafka offsets into an archive. Its results stay in its folder.

    Example: `tailwatch archive --data /var/lib/tailwatch --archive s3://telemetry/tailwatch`
    """
    from tailwatch.archive.bucket import open_bucket
    from tailwatch.archive.moving import move_store
    from tailwatch.cli.output import say
    from tailwatch.config import load_settings

    settings = load_settings(config, data=data, archive={"url": archive})
    bucket = open_bucket(settings.archive)
    files, size_bytes = move_store(settings, bucket)
    say(f"{bucket.url} holds the samples, as {files:,} files of {size_bytes / 1e6:,.1f} MB in all.")
    say(f"From now on: tailwatch serve --data {settings.data} --archive {bucket.url}")
