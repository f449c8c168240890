import pandas as pd
from pydantic import Field

from pipecfg import Step, StepOutput


class Overdue(Step):
    """Count the loans that were kept too long."""

    loans: pd.DataFrame
    allowed_days: int = Field(14, gt=0)

    class Output(StepOutput):
        late: int
        longest: int

    def execute(self):
        self.output.late = int((self.loans["days"] > self.allowed_days).sum())
        self.output.longest = int(self.loans["days"].max())
