#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# SEEDS=17..17 VERBOSE=1 prove -lv t/simulation.t shows one history.

use Cpanel::JSON::XS qw(decode_json encode_json);
use List::Util 'first';
use POSIX '_exit';
use Test::More;
use Regent::Test::Simulation;

my ($from, $to) = ($ENV{SEEDS} // '1..2000') =~ /(\d+)/g;

sub history ($seed) {
    my $simulation = Regent::Test::Simulation->new(seed => $seed, verbose => $ENV{VERBOSE});
    my ($broken) = $simulation->run;
    return { broken => $broken && $simulation->description . ": $broken", struck_in => $simulation->{struck_in} // '' };
}

# In batches, two processes at a time: the managers that a history kills are never cleaned up.
sub histories (@seeds) {
    my (@running, @results);
    while (@seeds || @running) {
        while (@seeds && @running < 2) {
            my @batch = splice @seeds, 0, 100;
            my $pid   = open(my $pipe, '-|') // die "fork: $!";    ## no critic (BriefOpen)
            if (!$pid) {
                syswrite STDOUT, encode_json([map { history($_) } @batch]);
                _exit(0);
            }
            push @running, $pipe;
        }
        push @results, decode_json(scalar readline shift @running)->@*;
    }
    return @results;
}

my @results = histories($from .. $to);
my @broken  = map { $_->{broken} // () } @results;
is_deeply [grep { !/without a working primary/ } @broken], [], "no write is lost in histories $from to $to";
TODO: {
    local $TODO = 'some histories end without a primary';
    is scalar(@broken), 0, 'every promise holds';
}

if (!$ENV{SEEDS}) {
    my %struck = map { $_->{struck_in} => 1 } @results;
    ok $struck{$_}, "a fault struck in $_"
        for map({ "failover $_" } qw(lock freeze fence collect catch_up park confirm promote open repoint)),
        map { "switch $_" } qw(lock prepare withdraw block catch_up promote open retire repoint);

    no warnings qw(redefine once);    ## no critic (ProhibitNoWarnings)
    my $first_broken = sub (@seeds) {
        first { defined } map { $_->{broken} } histories(@seeds);
    };
    {
        local *Regent::Act::Fence::close_primary =
            sub ($fence) { $fence->add(process_gone => 'pretended'); Future->done };
        like $first_broken->(1 .. 200), qr/acknowledged/, 'without the fence, the simulation goes red';
    }
    {
        local *Regent::Decide::Failover::votes_needed = sub (@) { 1 };
        like $first_broken->(1 .. 400), qr/split.*(?:acknowledged|without a working primary)/,
            'and so it does without the quorum rule';
    }
}

done_testing;
