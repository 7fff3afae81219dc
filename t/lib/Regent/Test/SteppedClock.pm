package Regent::Test::SteppedClock;

use v5.26;
use warnings;

# Loaded first into a Regent process: its wall clock is off by the seconds in the file $ENV{REGENT_CLOCK_STEP}.

use Time::HiRes ();

my $true_time = \&Time::HiRes::time;
{
    no warnings 'redefine';    ## no critic (ProhibitNoWarnings)
    *Time::HiRes::time = sub : prototype() {
        open my $file, '<', $ENV{REGENT_CLOCK_STEP} or return $true_time->();
        my $step = readline $file;
        close $file;
        return $true_time->() + $step;
    };
}

1;
