#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# SEEDS=1..20000 runs more histories; SEEDS=17..17 VERBOSE=1 shows one.

use Test::More;
use Regent::Test::Simulation::Batch 'histories';
use Regent::Test::Simulation::Plots qw(operations plots second_faults steps_of);

my ($from, $to) = ($ENV{SEEDS} // '1..2000') =~ /(\d+)/g;

my @results = histories([$from .. $to]);
my @broken  = map { $_->{broken} // () } @results;
is scalar(@broken), 0, "every promise holds in histories $from to $to" or diag map { "$_\n" } @broken;

if (!$ENV{SEEDS}) {
    my %plot = plots;
    my %seen =
        map { ($_->{plot} => 1, $_->{struck_in} ? ($_->{struck_in} => 1, $_->{second_fault} => 1) : ()) } @results;
    ok $seen{$_}, "a history had $_" for sort(keys %plot), second_faults;
    ok $seen{$_}, "a fault struck in $_" for map { steps_of($_) } operations;

    # Chance seldom hits the moment at which two servers are writable, and only a fence keeps one of them silent.
    my %opening = (plot => 'partition', semisync => 1, strikes_at => qr/open|repoint/);
    for my $fault (qw(standby_takes_over manager_suspended)) {
        my @histories = histories([1001 .. 1050], %opening, second_fault => $fault);
        is_deeply [map { $_->{broken} // () } @histories], [], "every promise holds with $fault at the opening";
    }
}

done_testing;
