"""What every layer shares: settings, bundled files, progress and the event loop."""
