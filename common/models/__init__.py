"""The networks. Every text generator implements `generator.Generator`."""
