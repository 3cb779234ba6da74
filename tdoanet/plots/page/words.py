"""Each reason for a row's status, as the page says it."""

from tdoanet.solvers import Reason

SENTENCES = {
    Reason.NOISE_UNKNOWN: "There is no error bar, as no sensor was spare and the times' error was not given.",
    Reason.IMPRECISE: "The error is too large for this to stand for one place.",
    Reason.UNCHECKED: "No sensor was spare to check it, and the waveforms do not show that all heard one sound.",
    Reason.MOVING: "The source moved too far while its sound lasted.",
    Reason.SECOND_POSITION: "A second position, the hollow diamond, fits the same arrivals as well.",
    Reason.OTHER_PEAKS: "An echo or another source points elsewhere, and may be the true one.",
    Reason.ITERATIONS: "The optimizer stopped before it reached the best position.",
    Reason.FAR_SOURCE: "The source is too far from these sensors to tell its range, so only its direction is known.",
    Reason.PAUSE: "The source was not heard near this time, so this is where its track would have led.",
    Reason.CHANCE_FIT: "So many sensors were left out that unrelated sounds would fit as well.",
    Reason.DEPLOYMENT: "The events together show that the sensors' positions, clocks or speed are wrong.",
    Reason.GEOMETRY: "These sensors cannot see a move of the source in some direction.",
    Reason.MISFIT: "No position explains the arrivals. A clock, the survey or the speed may be wrong.",
    Reason.OPEN_LOOPS: "The delays between the pairs of sensors contradict each other.",
    Reason.TOO_FEW_SENSORS: "Too few sensors heard it to place it.",
    Reason.COMMON_MODE: "What the channels share reached them by wire, all at once, and not from a source.",
    Reason.NO_SIGNAL: "The sensors share no more sound than chance would give.",
    Reason.NO_TRACK: "It fits no track, and too few like it follow to start one.",
}
