#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# How many exchanges with the hosts lie one after another between the old primary's end and the new one's opening.
# They are counted on the simulation's clock, where nothing else takes any time.

use lib 't/lib';
use Test::More;
use Regent::Test::Simulation;

my %EXPECTED = (crash => { mysql => 10, mariadb => 10 }, switch => { mysql => 4, mariadb => 5 });

for my $plot (sort keys %EXPECTED) {
    for my $flavor (qw(mysql mariadb)) {
        for my $gtid (0, 1) {
            my $simulation = Regent::Test::Simulation->new(seed => 1, plot => $plot, verbose => $ENV{VERBOSE});
            is $simulation->count_round_trips(flavor => $flavor, gtid => $gtid), $EXPECTED{$plot}{$flavor},
                "a $plot on $flavor, with " . ($gtid ? 'GTIDs' : 'positions');
        }
    }
}

done_testing;
