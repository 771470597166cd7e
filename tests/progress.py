import mobe_export


class Killed(BaseException):
    pass


class Recorder(mobe_export.Progress):
    """Stops the run at the first stage or note that begins with `stop_in`."""

    def __init__(self, stop_in=()):
        self.resumed, self.notes, self.stop_in = {}, [], stop_in

    def start(self, stage, total, done=0):
        self.resumed[stage] = done
        if stage.startswith(self.stop_in):
            raise Killed

    def note(self, message):
        self.notes.append(message)
        if message.startswith(self.stop_in):
            raise Killed
