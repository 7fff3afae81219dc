#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Each of the chaos run's checks on data can fail, and each excuse covers only what it should.

use lib 't/lib';
use Test::More;
use Regent::Test::Chaos::Invariants 'breaches_of';

# Write N is sent at time N, to the Nth of @servers.
sub acks (@servers) {
    return [map { { id => $_, server => $servers[$_ - 1], sent => $_, acknowledged => $_ + 0.1 } } 1 .. @servers];
}

# A lossless failover from A to B after write 2, but for %facts.
sub broken (%facts) {
    my %is_gone  = map { $_ => 1 } (delete $facts{gone} // [])->@*;
    my @breaches = breaches_of({
        strict    => 1,
        first     => 'A',
        acks      => acks(qw(A A B B)),
        earlier   => [0],
        present   => { map { $_ => 1 } grep { !$is_gone{$_} } 0 .. 9 },
        promoted  => ['B'],
        verdicts  => ['lossless'],
        checksums => [7, 7, 7],
        discarded => {},
        map({ $_ => [] } qw(unprotected stray)), %facts
    });
    return join ', ', map { $_->[0] } @breaches;
}

sub window ($server, $from, $until) { return [{ server => $server, from => $from, until => $until }] }

my @unknown = (verdicts => ['unknown']);

is broken(),                                         '',                              'a clean failover';
is broken(gone => [2]),                              'no write lost, a true verdict', 'a lost write';
is broken(gone => [2], @unknown),                    'no write lost',                 'whatever the verdict';
is broken(gone => [0]),                              'no write lost',                 'a row of an earlier round';
is broken(gone => [2], strict => 0, @unknown),       '',                              'asynchronous loss, admitted';
is broken(gone => [2], strict => 0),                 'a true verdict',                'denied';
is broken(gone => [2], strict => 0, verdicts => []), 'no write lost',                 'or not mentioned';

my @off = (unprotected => window('A', 2, 3));
is broken(gone => [2], @off, @unknown), '',               'semi-sync was off for that write';
is broken(gone => [2], @off),           'a true verdict', 'which excuses no verdict';
is broken(gone => [1], @off, @unknown), 'no write lost',  'no earlier write';
is broken(gone => [3], @off, @unknown), 'no write lost',  'and none on another server';

my @by_hand = (discarded => { 2 => 1 }, verdicts => []);
is broken(gone => [2],    @by_hand), '',              'the DBA threw it away';
is broken(gone => [1, 2], @by_hand), 'no write lost', 'but not the other';

my @return = (acks => acks(qw(A B A B)));
is broken(@return),                                          'one writer', 'two servers take turns';
is broken(promoted => []),                                   'one writer', 'a writer that nobody promoted';
is broken(@return, promoted => [qw(B A B)]),                 '',           'each turn had its promotion';
is broken(@return, gone => [3], stray => window('A', 3, 3)), '',           'a server that booted writable';
is broken(@return, stray => window('A', 2, 2.5)),            'one writer', 'and wrote on after it was seen closed';

is broken(checksums => [7, 7, 8]), 'the same data', 'a replica differs';

done_testing;
