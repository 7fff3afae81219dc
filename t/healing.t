#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# The pure rules of healing: a rewind with nobody's word, a reopening, an acker for a stalled primary, a relapse, a donor.

use Test::More;
use Regent::Decide::Ackers qw(may_be_fenced_by_hand spare_ackers);
use Regent::Decide::Gate 'objection';
use Regent::Decide::Relapse 'relapsed_replicas';
use Regent::Decide::Reopening 'doubts_about_reopening';
use Regent::Decide::Reseed 'choose_donor';
use Regent::Decide::Rewind 'doubt_about_clients';
use Regent::Decide::Topology 'find_primary';
use Regent::Decide::Trouble 'trouble_with';
use Regent::Test::Snapshot qw(at down snapshot strict_semisync);

sub with_primary (@changes) {
    my %primary = (
        id          => 'P',
        state       => 'up',
        read_only   => 0,
        sync_binlog => 1,
        flavor      => 'mysql',
        release     => 80_033,
        uuid        => 'p' x 36,
        gtids       => '',
        semisync    => strict_semisync()
    );
    my $snapshot = snapshot(P => \%primary, map({ ("$_.channel.receiver" => 'running') } qw(A B)), @changes);
    return ($snapshot, $snapshot->{servers}[0]);
}

sub ids (@rows) {
    return join ' ', map { $_->{id} } @rows;
}

subtest 'whether a client may have been told' => sub {
    my $strict    = strict_semisync(fallbacks => 0);
    my %promotion = (
        primary   => 'P',
        semisyncs => { P                   => $strict },
        semisync  => { proves_nothing_lost => 1 },
        verdict   => { name                => 'lossless' },
        last_seen => { started_at          => 1, clock => 100 }
    );
    my %restarted = (started_at => 200, clock => 201);
    my %lived_on  = (started_at => 1,   clock => 150, semisync => $strict);
    my $doubt     = sub ($time, %seen) {
        my $found = doubt_about_clients(
            [{ time => $time }],
            promotion     => \%promotion,
            first_contact => \%restarted,
            ping_interval => 1,
            %seen
        );
        return $found ? $found->{text} . ($found->{spoils_verdict} ? ' (lost)' : '') : '';
    };
    is $doubt->(101),                              '', 'not after a crash just after the last look';
    is $doubt->(140, first_contact => \%lived_on), '', 'nor if commits waited all along';
    like $doubt->(110), qr/nobody could see.*lost/, 'but if they were written later';
    like $doubt->(101, stopped_cleanly => 1),     qr/shut down.*lost/,       'after a clean stop';
    like $doubt->(101, promotion       => undef), qr/no failover on record/, 'without a record';
    like $doubt->(101, promotion       => { %promotion, verdict => { name => 'unknown' } }), qr/not proved/,
        'without its proof';
    like $doubt->(160, first_contact => \%lived_on), qr/after Regent had closed/, 'if written after the demotion';
    like $doubt->(140, first_contact => { %lived_on, semisync => { %$strict, fallbacks => 1 } }), qr/fell back.*lost/,
        'after a fallback';
    like $doubt->(140, first_contact => \%lived_on, promotion => { %promotion, unparked => ['B'] }),
        qr/B could have restarted/, 'with an acker that was not parked';
};

subtest 'what a reopening lacks' => sub {
    my $codes = sub (@changes) {
        join ' ', map { $_->{code} } doubts_about_reopening(with_primary(@changes));
    };
    is $codes->(),                                '',                        'nothing, with every replica there';
    is $codes->(down('B')),                       'no_quorum',               'a majority';
    is $codes->(down('B'), 'P.sync_binlog' => 0), 'no_quorum may_have_more', 'a binlog that was synced';
    is $codes->(down('B'), 'B.ignore_fail' => 1, 'memory.may_be_open' => 'B'), 'given_up',
        'word of a winner that was given up';
};

subtest 'an acker for a stalled primary' => sub {
    is ids(spare_ackers(with_primary('A.channel.receiver' => 'stopped'))), 'B', 'a replica that receives';
    is ids(spare_ackers(with_primary('B.channel.receiver' => 'connecting', 'B.semisync.acknowledges' => 1))), 'B A',
        'first one that waits to try again';
    is ids(spare_ackers(with_primary('A.semisync.acknowledging' => 1, 'A.channel.received' => at(200)))), '',
        'none while an acker is at work';
    ok may_be_fenced_by_hand(with_primary('A.channel.receiver' => 'stopped', 'A.semisync.acknowledges' => 1)),
        'a stopped acker may be a fence';
    ok !may_be_fenced_by_hand(with_primary(down('A'))), 'a dead one is not';
};

subtest 'a replica that has forgotten its source' => sub {
    my @restarted = (
        'A.remembered' => {
            started_at  => 0,
            clock       => 100,
            attached_at => 90,
            channel     => { source => 'P', by_gtid => 'slave_pos', receiver => 'running' }
        }
    );
    my $found = sub (@changes) { ids(relapsed_replicas(with_primary(@restarted, @changes))) };
    is $found->('A.channel.source' => 'B'),                                 'A', 'it has its former source';
    is $found->('A.channel' => undef),                                      'A', 'or none';
    is $found->('A.channel' => undef, 'A.remembered.clock' => 5000),        '',  'not long after it was attached';
    is $found->('A.channel.source' => 'B', 'A.remembered.started_at' => 1), '',  'nor without a restart';
    is $found->('A.channel.source' => 'B', down('B')), '', 'nor if its source may have been promoted';
};

subtest 'a primary that is fenced by its ackers, beside its successor' => sub {
    my @promoted = (
        'memory.primary'     => 'P',
        'P.semisync.clients' => 0,
        'A.read_only'        => 0,
        'A.channel.receiver' => 'stopped',
        'A.remembered'       => { started_at => 1, read_only => 1 },
        'B.channel.source'   => 'A'
    );
    my ($snapshot) = with_primary(@promoted);
    is ids(find_primary($snapshot)), 'A', 'is not the primary';
    like objection(start_receiver => { id => 'B', source => 'P', snapshot => $snapshot }), qr/A is writable/,
        'and gets no acker';
    is ids(find_primary((with_primary(@promoted, 'P.semisync.clients' => 1))[0])), 'P', 'one that can commit is';
};

subtest 'the way to start a replica' => sub {
    my $told = sub (@changes) {
        my ($snapshot, $primary) = with_primary(@changes);
        return scalar trouble_with($snapshot, $snapshot->{servers}[1], $primary);
    };
    like $told->('A.channel.applier' => 'stopped'), qr/'regent rejoin A' starts it/, 'a rejoin';
    like $told->('A.channel.receiver' => 'stopped', 'A.channel.source' => 'B'),
        qr/; running START REPLICA there starts it/,
        'but not for one of the second tier, which that would move';
    is $told->('A.channel.receiver' => 'connecting'), 'does not receive from its source', 'nor for one that is trying';
};

subtest 'the donor of a reseed' => sub {
    my $donor = sub (@changes) {
        my ($snapshot, $primary) = with_primary(@changes);
        return choose_donor($snapshot, $snapshot->{servers}[1], $primary)->{id};
    };
    is $donor->(), 'B', 'a replica';
    is $donor->(@$_), 'P', "the primary, with $_->[0]"
        for ['B.channel.delay' => 60], ['memory.rewinds.B' => {}], ['memory.doubted.B' => 'holes'];
};

done_testing;
