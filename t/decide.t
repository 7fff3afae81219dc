#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Decide::Diagnosis qw(diagnose diagnose_stall);
use Regent::Decide::Failover 'plan_failover';
use Regent::Decide::Topology 'find_primary';
use Regent::Decide::Verdict 'verdict';
use Regent::Test::Snapshot qw(at down snapshot strict_semisync);

sub planned ($changes, %request) {
    my $snapshot = snapshot(@$changes);
    return plan_failover($snapshot, $snapshot->{servers}[0], host => { process => 'unknown' }, %request);
}

subtest election => sub {
    my @cases = (
        [A => 'comes later',        []],
        [B => 'has received more',  ['B.channel.received' => at(200),         'B.channel.executed'       => at(4)]],
        [A => 'comes later',        ['B.channel.received' => at(200),         'settings.latest_priority' => 0]],
        [B => 'candidate_master=1', ['A.channel.received' => at(200),         'B.candidate_master'       => 1]],
        [B => 'no_master',          ['A.no_master'        => 1,               'A.candidate_master'       => 1]],
        [B => 'errant',             ['A.gtids'            => 'a' x 36 . ':1', 'A.candidate_master'       => 1]],
        [B => 'filters',            ['A.channel.filters'  => 'Replicate_Do_DB=a']],
        [B => 'delayed',            ['A.channel.delay'    => 60]],
        [B => 'older replicas',     ['A.release'          => 80_402]],
        [B => 'another site',       ['P.site'             => 'east', 'A.site' => 'west', 'B.site' => 'east']],
        [
            B => '100 MB',
            [
                'A.candidate_master' => 1,
                map { $_ => at(2e8) } qw(A.channel.received B.channel.received B.channel.executed)
            ]
        ],
        [B => 'cannot catch up', ['A.candidate_master' => 1, 'A.helper' => 0, 'B.channel.received' => at(200)]],
    );
    for my $case (@cases) {
        my ($winner, $reason, $changes) = @$case;
        my $plan = planned($changes);
        like "$plan->{winner} over: " . join('', values $plan->{passed_over}->%*), qr/\A$winner over: .*$reason/,
            "$winner wins; the other: $reason";
    }
    is planned(['A.release' => 80_402], to => 'A')->{winner}, 'A', 'a newer server is promoted when asked for';
};

subtest refusals => sub {
    my @semisync       = ('P.remembered.semisync' => strict_semisync(), 'A.semisync.acknowledges' => 1);
    my @stopped_writer = ('B.read_only'    => 0,   map { ("B.channel.$_" => 'stopped') } qw(receiver applier));
    my @stale          = ('memory.primary' => 'P', 'memory.last_contact' => 990, 'memory.samples' => [[970, at(500)]]);
    my @cases          = (
        ['',          []],
        ['no_quorum', [down('B')]],
        ['',             [down('B')], host   => { process => 'gone' }],
        ['',             [down('B')], manual => 1],
        ['',             [down('B'), 'B.ignore_fail' => 1]],
        ['lone_acker',   [down('B'), @semisync], manual => 1],
        ['',             [down('B'), @semisync], manual => 1, accept_loss => 1],
        ['',             [down('B'), @semisync], host => { process => 'gone', binlog => 1, binlog_whole => 1 }],
        ['',             [down('B'), @semisync, 'B.remembered.semisync.acknowledges' => 0], manual => 1],
        ['',             [down('B'), @semisync, 'P.remembered.semisync.acks'         => 2], manual => 1],
        ['max_loss',     \@stale],
        ['',             [@stale, 'memory.samples' => [[985, at(500)]]]],
        ['cooldown',     ['memory.last_failover'   => 900]],
        ['paused',       ['memory.paused'          => {}]],
        ['',             ['memory.paused'          => { until => 999 }]],
        ['no_fence',     ['settings.require_fence' => 1, 'memory.guard' => 3]],
        ['',             ['settings.require_fence' => 1, @semisync, 'B.semisync.acknowledges' => 1]],
        ['other_writer', ['B.channel' => undef, 'B.read_only' => 0]],
        ['other_writer', \@stopped_writer],
        ['',             [@stopped_writer, 'B.remembered' => { read_only => 0, started_at => 1 }]],
        ['no_fence',     ['settings.require_fence' => 1, @semisync, 'B.semisync.acknowledges' => 1, watched => undef]],
        ['lone_acker',   [@semisync,       'P.remembered.semisync.strangers' => 1]],
        ['lone_acker',   [@semisync,       'memory.promised'                 => { position => at(200) }]],
        ['other_writer', [@stopped_writer, 'memory.was_open'                 => 0]],
        ['clustered',    ['B.clustered' => 'Galera']],
    );
    for my $number (0 .. $#cases) {
        my ($expected, @case) = $cases[$number]->@*;
        is join(' ', map { $_->{code} } planned(@case)->{refusals}->@*), $expected,
            "case $number: " . ($expected || 'goes on');
    }
};

subtest diagnosis => sub {
    my $witness =
        sub ($answer, $beside = 0) { (witnesses => [{ id => 'A', answer => $answer, beside_manager => $beside }]) };
    my @cases = (
        ['alive',    [], probe => { answer => 'alive' }],
        ['alive',    [], $witness->('alive')],
        ['alive',    [], $witness->('silent'), receiving => ['B']],
        ['crashed!', [], probe => { answer => 'refused' }, process => 'gone', quiet_for => 0],
        ['crashed',  ['settings.failover_grace' => 60],   probe => { answer => 'refused' }, process => 'gone'],
        ['crashed!', [],                                  probe => { answer => 'refused' }],
        ['stopping', ['A.channel.receiver' => 'running'], probe => { answer => 'refused' }],
        ['stopping', [], probe => { answer => 'refused' }, process => 'present', quiet_for => 1e6],
        ['suspect',  [], $witness->('silent'), quiet_for => 2.9],
        ['silent!',  ['A.channel.receiver' => 'running'], $witness->('silent')],
        ['unknown',  []],
        ['unknown',  [], $witness->('untested')],
        ['unknown',  [], $witness->('silent', 1)],
    );
    for my $case (@cases) {
        my ($expected, $changes, %evidence) = @$case;
        my $snapshot  = snapshot(@$changes);
        my $diagnosis = diagnose(
            $snapshot,
            $snapshot->{servers}[0],
            {
                probe     => { answer => 'silent' },
                process   => 'unknown',
                witnesses => [],
                receiving => [],
                quiet_for => 3,
                %evidence
            }
        );
        is $diagnosis->{name} . ($diagnosis->{fail_over} ? '!' : ''), $expected, "$expected: $diagnosis->{reason}";
    }
    my $after_half_a_second = sub (%changes) {
        my $snapshot = snapshot();
        $snapshot->{settings}{host_timeout} = 0.5;
        my (undef, @replicas) = $snapshot->{servers}->@*;
        my %lost      = (answer => 'silent', host_is_silent => 1);
        my @witnesses = map { +{ %lost, id => $_->{id} } } @replicas[0 .. ($changes{witnessed_by} // @replicas) - 1];
        my %evidence =
            (probe => \%lost, process => 'unknown', receiving => [], quiet_for => 0.5, host_quiet_for => 0.5);
        return diagnose($snapshot, $snapshot->{servers}[0], { %evidence, witnesses => \@witnesses, %changes })->{name};
    };
    is $after_half_a_second->(), 'silent', 'host_timeout: a host that is silent to all';
    is $after_half_a_second->(host_quiet_for => 0.2),                    'suspect', 'not one that was heard meanwhile';
    is $after_half_a_second->(probe          => { answer => 'silent' }), 'suspect', 'or shakes hands';
    is $after_half_a_second->(witnessed_by   => 1), 'suspect', 'or that only half of the voters have lost';
    my $stall = sub ($state, %more) {
        diagnose_stall({ failure_timeout => 3 },
            { sessions => [{ time => 5, state => $state }], stuck_for => 5, write_failing_for => 0, %more });
    };
    is $stall->('Sending data'),                                undef, 'a long query is no stall';
    is $stall->('Commit')->{fail_over},                         0,     'a stall alone is an alert';
    is $stall->('Commit', write_failing_for => 3)->{fail_over}, 1,     'with failing trial writes, a failover';
    is $stall->('Waiting for semi-sync ACK from slave', write_failing_for => 3)->{fail_over}, 0,
        'but never for a missing acker';
};

subtest topology => sub {
    my $primary  = sub (@changes) { my ($row, $why) = find_primary(snapshot(@changes)); $row ? $row->{id} : $why };
    my @promoted = ('A.channel' => undef, 'A.read_only' => 0);
    is $primary->(), 'P', 'a dead primary is learnt from its replicas';
    like $primary->(@promoted), qr/follow P, but A is writable/, 'half a failover, with no memory, is no guess';
    is $primary->(@promoted, 'memory.primary' => 'A'), 'A', 'with memory it is';
    is $primary->(@promoted, 'B.channel.source' => 'A', 'memory.primary' => 'P'), 'A',
        q{another manager's failover is adopted};

    my @active = ('A.read_only'                 => 0, 'memory.primary' => 'A', 'A.remembered.channel.source' => 'P');
    my @leaf   = ('B.remembered.channel.source' => 'P');
    is $primary->(@active, @leaf), 'A', 'the passive half of a ring has died, with a replica of its own';
    is $primary->(@active, @leaf, 'P.state' => 'up', 'P.read_only' => 1), 'A', 'or it has lost its channel';
    is $primary->(@active, 'B.remembered.channel.source' => 'A'),         'P', 'unless a replica has been moved to it';
    is $primary->(@active, @leaf, 'A.remembered.channel' => undef),       'P', 'or the former primary has';
    like $primary->('A.read_only' => 0, 'B.channel.source' => 'A'), qr/A is writable and has replicas, but follows P/,
        'with no memory, half a ring is no guess';
};

subtest verdict => sub {
    my %read =
        (tail => { complete => 1, to => at(100) }, host => { binlog_whole => 1 }, fences => [{ stops_binlog => 1 }]);
    my $name = sub (%record) {
        verdict({ end => at(100), last_seen => { binlog => at(50) }, fences => [], semisync => {}, %record })->{name};
    };
    is $name->(%read),                                     'lossless', 'the binlog was read behind a fence';
    is $name->(%read, fences => []),                       'unknown',  'not without the fence';
    is $name->(%read, host => {}),                         'unknown',  'nor after a reboot without sync_binlog';
    is $name->(%read, last_seen => { binlog => at(150) }), 'lost',     'nor if it is shorter than it was';
    is $name->(semisync => { proves_nothing_lost => 1 }),  'lossless', 'semi-sync';
    is $name->(semisync => { proves_nothing_lost => 1 }, assured_from => at(120)), 'unknown',
        'not for writes from before it was on';
    is $name->(%read, missing => ['B has more']), 'lost', 'known losses come first';
};

done_testing;
