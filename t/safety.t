#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# The pure rules on which the promises rest: containment, evidence, the gate, and recovery.

use Test::More;
use Regent::Decide::Containment qw(containment outdated_histories past_the_cut);
use Regent::Decide::Evidence    qw(may_have_holes still_holds);
use Regent::Decide::Gate 'objection';
use Regent::Decide::Recovery 'recovery';
use Regent::Decide::Topology 'find_primary';
use Regent::Test::Snapshot qw(at down snapshot);

my $UUID = 'c' x 36;

sub by_gtid ($range, %more) { return { flavor => 'mysql', gtids => "$UUID:$range", complete => 1, %more } }

subtest containment => sub {
    my @cases = (
        [yes => 'a later position', { position => at(200) },  { position => at(100) }],
        [no  => 'an earlier one',   { position => at(100) },  { position => at(200) }],
        [yes => 'a later file',     { position => at(4, 2) }, { position => at(200) }],
        [
            no => 'unless the file was cut',
            { position => at(4, 2), sizes => { 'bin.000001' => 150 } }, { position => at(200) }
        ],
        [no      => 'another history',          { position => at(200), history => 1 }, { position => at(100) }],
        [unknown => 'nothing to compare',       { position => at(200) },               {}],
        [yes     => 'more GTIDs',               by_gtid('1-9'),                        by_gtid('1-5')],
        [no      => 'a hole among them',        by_gtid('1-3:5-9'),                    by_gtid('1-5')],
        [no      => 'GTIDs of another history', by_gtid('1-9'),                        by_gtid('1-5', history  => 1)],
        [unknown => 'GTIDs that are not all',   by_gtid('1-9'),                        by_gtid('1-5', complete => 0)],
    );
    is containment($_->@[2, 3])->{answer},                     $_->[0],     "$_->[0]: $_->[1]" for @cases;
    is containment(by_gtid('1-3'), by_gtid('1-5'))->{missing}, "$UUID:4-5", 'what is missing is named';

    my $birth = sub ($id, $file, $time) { +{ id => $id, file => at(4, $file)->{file}, time => $time } };
    is_deeply [outdated_histories($birth->(A => 1, 10), $birth->(B => 2, 20))], [],    'a rotation is one history';
    is_deeply [outdated_histories($birth->(A => 2, 10), $birth->(B => 1, 20))], ['A'], 'a reset is another';

    my @replicas = snapshot('A.channel.received' => at(300), 'B.channel.received' => at(4, 2))->{servers}->@[1, 2];
    is_deeply [map { $_->{id} } past_the_cut({ 'bin.000001' => 200 }, @replicas)], ['B'],
        'a replica that followed a shortened binlog only seems to be ahead';
    is_deeply [past_the_cut({ 'bin.000001' => 300 }, @replicas)], [], 'but is, if nothing was cut';
};

subtest evidence => sub {
    my %evidence = (subject => 'P', clock => 'boot 1', until => 10);
    my %present  = (subject => 'P', clock => 'boot 1', time  => 9);
    ok still_holds(\%evidence, \%present), 'it holds for its subject, in its time';
    ok !still_holds(\%evidence, { %present, @$_ }), "and not with another $_->[0]"
        for [subject => 'A'], [clock => 'boot 2'], [time => 11];

    my $has_holes = sub ($setting, %restart) { !!may_have_holes({ flush_at_commit => $setting }, \%restart) };
    ok !$has_holes->(1, crashed => 1, rebooted => 1), 'durable tables are whole after any crash';
    ok !$has_holes->(2, crashed => 1),                'those in the page cache, if the host stayed up';
    ok $has_holes->(2, crashed => 1, rebooted => 1),  'and not otherwise';
    ok $has_holes->(0, crashed => 1),                 'those in memory are not';
    ok !$has_holes->(0),                              'unless the server stopped cleanly';
};

subtest gate => sub {
    my @alive     = ('P.state'     => 'up', 'P.read_only' => 1);
    my @by_hand   = ('B.read_only' => 0,    'B.channel'   => undef);
    my @b_drained = (down('B'), 'B.drained' => {});
    my @cases     = (
        ['fewer than half', publish => P => [@alive, down('A'), @b_drained]],
        ['out of reach',    lower   => P => [@alive, down('A'), @b_drained], stopped => []],
        ['',                open    => P => [@alive]],
        ['B is writable',   open    => P => [@alive, @by_hand]],
        ['',                open    => A => [@by_hand], replaced => 'B', promoting => 1],
        ['deposed', open => P => [@alive, map({ ("memory.behind.$_" => {}) } qw(A B)), 'memory.deposed.P' => {}]],
        ['paused',  open => P => [@alive], paused => 1],
        ['',        open => P => [@alive], paused => 1, ordered => 1],
        ['',                    publish        => P => [@alive]],
        ['fewer than half',     publish        => P => [@alive, down('A'), down('B')]],
        ['',                    kill           => P => [], promoting => 1, replaced => 'P', process => { proved => 1 }],
        ['no process is known', kill           => P => [], promoting => 1, replaced => 'P', process => {}],
        ['not being replaced',  kill           => A => [], promoting => 1, replaced => 'P', process => { proved => 1 }],
        ['',                    start_receiver => A => [],                           source  => 'P'],
        ['out of reach',        start_receiver => A => [down('B'), 'A.locked' => 0], source  => 'P'],
        ['',                    discard        => A => [],                           drained => 1],
        ['only copy',           discard        => A => []],
        ['only copy',           discard => A => [], copy => { position => at(100) }, relay => { position => at(200) }],
        ['',                    discard => A => [], copy => { position => at(200) }, relay => { position => at(200) }],
    );
    for my $case (@cases) {
        my ($expected, $act, $id, $changes, %facts) = @$case;
        my $objection = objection($act, { id => $id, snapshot => snapshot(@$changes), %facts }) // '';
        like $objection, $expected ? qr/$expected/ : qr/\A\z/, "$act $id: " . ($objection || 'goes through');
    }
};

subtest 'a standby takes over a pair whose fenced primary is back' => sub {
    my @changes = (
        down('B'),
        'P.state'        => 'up',
        'P.semisync'     => { active => 1, clients => 0 },
        'memory.primary' => 'P',
        'A.channel'      => undef,
        'A.read_only'    => 0,
        'A.has_written'  => 1,
        'A.remembered'   => { read_only => 1, channel => { source => 'P' } }
    );
    is((find_primary(snapshot(@changes, 'memory.took_over' => 1)))[0]{id}, 'A', 'the promoted replica is the primary');
    is((find_primary(snapshot(@changes)))[0]{id}, 'P', 'but not one that a person has detached');
};

subtest recovery => sub {
    my %journal = (
        kind            => 'failover',
        number          => 1,
        primary         => 'P',
        winner          => 'A',
        replicas        => [qw(A B)],
        read_only_since => { A => 1, B => 1 },
        flavor          => 'mysql',
        gtids           => '',
    );
    my @reopened = ('P.state' => 'up', 'P.read_only' => 0, 'B.channel.receiver' => 'running', 'A.gtid_mode' => 'ON');
    my @cases    = (
        ['undo',          preparing => []],
        ['go_on freeze',  closing   => []],
        ['go_on promote', promoting => ['A.channel'        => undef, 'A.read_only' => 0]],
        ['stop',          closing   => ['A.channel'        => undef]],
        ['stop',          closing   => ['B.read_only'      => 0]],
        ['go_on freeze',  closing   => ['B.read_only'      => 0, 'B.started_at' => 2]],
        ['stop',          closing   => ['A.channel.source' => 'B']],
        ['undo',          closing   => \@reopened],
        ['undo',          promoting => \@reopened],
        ['stop',          promoting => [@reopened, 'A.gtids' => 'a' x 36 . ':1']],
        ['stop',          open      => \@reopened],
    );
    for my $case (@cases) {
        my ($expected, $phase, $changes) = @$case;
        my $recovery = recovery({ %journal, phase => $phase }, snapshot(@$changes));
        is join(' ', grep { defined } @$recovery{qw(action step)}), $expected, "$phase, $expected: $recovery->{why}";
    }
};

done_testing;
