#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Rings, tiers and channels as MHA's users have them. xt/mha-peer.t compares these with MHA itself, and xt/left-channels.t has
# the slower cases.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Layout qw(lay_out layout_of);

my %STAR = (sources => { 2 => 1, 3 => 1 }, writable => [1]);
my %RING = (sources => { 1 => 2, 2 => 1, 3 => 1 }, writable => [1]);
my %TIER = (sources => { 2 => 1, 3 => 2 }, writable => [1], sections => { server3 => { multi_tier_slave => 1 } });

sub mha ($box, $name, @flags) { return $box->command("masterha_$name", '--conf', $box->config, @flags) }

sub does_not_start ($box, $saying, $name) {
    my $manager = mha($box, 'manager');
    wait_until 'the manager watches or ends', sub { !$manager->is_running || $manager->output =~ /Ping.* succeeded/ };
    like $manager->stop->stderr, qr/Got ERROR: .*$saying/, $name;
    return;
}

scenario 'a manager does not start with a second writer, or a replica that was reset' => sub {
    my $box = cluster();
    my (undef, $second, $third) = $box->databases;
    lay_out($box, %TIER, writable => [1, 2]);
    does_not_start($box, qr/\Q$second\E is writable and has replicas/, 'a writable intermediate primary');
    $second->sql('SET GLOBAL read_only = 1');
    is mha($box, 'check_repl')->exit_code, 0, 'a read-only one will do';

    lay_out($box, %RING, writable => [1, 2]);
    does_not_start($box, qr/writable/, 'a ring with two writers');

    lay_out($box, %STAR);
    $third->sql('STOP SLAVE', 'RESET SLAVE');
    does_not_start($box, qr/\Q$third\E has no position/, 'a replica after RESET SLAVE');
};

scenario 'the passive half of a pair dies' => sub {
    my $box = cluster(size => 2);
    my ($active, $passive) = $box->databases;
    lay_out($box, sources => { 1 => 2, 2 => 1 }, writable => [1]);
    my $monitor = $box->monitor;
    await_rounds($active, 2);
    $passive->crash;
    await_rounds($active, 10);
    is status_of($box)->{primary}, "$active", 'the active half is still the primary';
    is scalar $box->history,       0,         'there is no failover' or return;

    $passive->start;
    insert_rows($active, 3);
    is_intact($box, primaries => [$active], replicas => [$passive], rows => 3);
    ok wait_until('the ring is closed', sub { $active->follows($passive) }), 'and the ring is whole';
};

scenario q{a switch leaves the channels of a ring as MHA's does} => sub {
    my $box = cluster(ssh => 0, settings => { repl_password => 'replsecret' }, repl_password => 'replsecret');
    my ($first, $second, $third) = $box->databases;
    my $switch_to = sub ($winner, @flags) {
        my @to = ('--new_master_host=127.0.0.1', '--new_master_port=' . $winner->port);
        return [
            mha($box, 'master_switch', qw(--master_state=alive --interactive=0), @to, @flags)->exit_code,
            layout_of($box)->@*
        ];
    };
    my @followers = map { "$_ read-only, from 2 as repl, Yes Yes" } 1, 3;

    lay_out($box, %TIER, sources => { 1 => 2, 2 => 1, 3 => 2 });
    is_deeply $switch_to->($second), [0, $followers[0], '2 writable', $followers[1]],
        'the ring is opened, and the old primary and the third tier go on replicating';
    is $switch_to->($first, '--orig_master_is_new_slave')->[0], 0, 'the old primary can be promoted again';

    lay_out($box, %RING, sections => { server2 => { skip_reset_slave => 1 } });
    is_deeply $switch_to->($second, '--orig_master_is_new_slave'),
        [0, $followers[0], '2 writable, from 1 as repl, Yes No', $followers[1]], 'skip_reset_slave';
    insert_rows($second, 3);
    is_intact($box, primaries => [$second], replicas => [$first, $third], rows => 3);
};

scenario '--skip_change_master brings every replica level, and leaves its channel' => sub {
    my $box = cluster();
    my ($primary, $winner, $other) = $box->databases;
    $box->sections->{server1}{master_binlog_dir} = $primary->datadir;
    $box->write_config;
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    my $end = insert_rows($primary, 5)->binlog_position;
    $primary->crash;
    my @dead = (qw(--master_state=dead --dead_master_host=127.0.0.1), '--dead_master_port=' . $primary->port);
    is mha($box, 'master_switch', @dead, qw(--interactive=0 --skip_change_master))->exit_code, 0, 'the failover';
    is_deeply layout_of($box), ['2 writable, from 1 as repl, No No', '3 read-only, from 1 as repl, No No'],
        'both still name the old primary';
    is $_->replication->{Exec_Master_Log_Pos}, $end->{pos}, "$_ stands at its end" for $winner, $other;

    $box->attach($other, $winner);
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
};

done_testing;
