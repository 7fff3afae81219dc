#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Chance seldom puts a fault into a step that makes only a call or two. This aims one at each step of each plot.
# EACH=N histories a step; FROM=SEED; ONLY=PATTERN of "plot, operation step". With VERBOSE=1 and EACH=1, it shows one.

use lib 't/lib';
use List::Util 'uniq';
use Test::More;
use Regent::Test::Simulation::Batch 'histories';
use Regent::Test::Simulation::Plots qw(plots steps_of);

my ($each, $from, $only) = ($ENV{EACH} // 50, $ENV{FROM} // 1, $ENV{ONLY} // qr//);

sub operations_in ($plot) {
    local $ENV{VERBOSE} = 0;
    return uniq sort map { $_->{struck_in} =~ /\A(\w+)/ } histories([1 .. 20], plot => $plot);
}

my %plot = plots;
my ($count, $struck) = (0, 0);
for my $plot (sort grep { "@{ $plot{$_}{then} // [] }" ne 'nothing' } keys %plot) {
    next if $only =~ /\A(\w+),/ && $1 ne $plot;
    for my $step (grep { "$plot, $_" =~ $only } map { steps_of($_) } operations_in($plot)) {
        my @results = histories([$from .. $from + $each - 1], plot => $plot, strikes_at => qr/\A$step\z/);
        my @broken  = map { $_->{broken} // () } @results;
        is scalar @broken, 0, "$plot, $step" or diag map { "$_\n" } @broken;
        $from   += $each;
        $count  += @results;
        $struck += grep { $_->{struck_in} } @results;
    }
}
ok $struck, "the fault struck in $struck of $count histories";

done_testing;
