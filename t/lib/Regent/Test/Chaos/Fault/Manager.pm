package Regent::Test::Chaos::Fault::Manager;

use v5.26;
use warnings;
use experimental 'signatures';

# The manager's own troubles, and operations that go wrong halfway.

use Time::HiRes        qw(sleep time);
use Regent::Test::Util qw(patience run_or_die);

sub faults ($class, %) {
    return (
        'manager loses primary'         => \&manager_loses_primary,
        'manager cut off'               => \&manager_cut_off,
        'kill primary and manager'      => \&kill_primary_and_manager,
        'power cut, manager dies'       => \&power_cut_and_manager_dies,
        'manager suspended'             => \&suspended,
        'manager suspended in failover' => \&suspended_in_failover,
        'hook fails in failover'        => \&hook_fails_in_failover,
        'hook fails in switch'          => \&hook_fails_in_switch,
        'switch, manager dies'          => sub ($round) { during_switch($round, \&kill_monitor) },
        'switch, kill primary'          => sub ($round) {
            during_switch($round, sub ($) { $round->primary->crash });
        },
        'switch, kill winner' => \&kill_switch_winner,
        'masterha_manager'    => \&masterha_manager,
    );
}

sub kill_monitor ($round) {
    $round->stage->monitor->slay;
    return $round->stage->start_monitor;
}

sub manager_loses_primary ($round) {
    $round->keeps_primary(1);
    $round->lab->cut($round->lab->manager, $round->pick(qw(in out both)), $round->primary->host);
    return sleep 2.5;
}

sub manager_cut_off ($round) {
    $round->keeps_primary(1);
    $round->lab->cut($round->lab->manager, 'both');
    return sleep 2.5;
}

sub kill_primary_and_manager ($round) {
    $round->primary->crash;
    sleep rand 0.1;
    kill_monitor($round);
    return $round->await_successor;
}

sub power_cut_and_manager_dies ($round) {
    $round->lab->cut_power($round->primary);
    sleep 1.3 + rand 0.6;
    kill_monitor($round);
    return $round->await_successor;
}

# Now and then for longer than any of its timeouts. The primary dies before it wakes, or after.
sub suspended ($round) {
    my $monitor = $round->stage->monitor->signal('STOP');
    sleep(rand() < 0.15 ? 11 : 1 + rand 3);
    $round->primary->crash if rand() < 0.5;
    $monitor->signal('CONT');
    if ($round->primary->pid) {
        $round->await_writes(50);
        $round->primary->crash;
    }
    return $round->await_successor;
}

# The standby shares nothing with the sleeper but the servers.
sub suspended_in_failover ($round) {
    my ($stage, $box) = ($round->stage, $round->box);
    my $home = $box->directory->child('standby');
    $home->remove_tree({ safe => 0 });
    my $sleeper = $stage->replace_monitor(fault => 'STOP,' . $round->pick(qw(freeze fence catch_up promote open)));
    my $standby = $stage->adopt($box->command('regent', 'monitor', '--conf', $box->config_for('standby')));
    $round->afterwards(sub { $sleeper->signal('CONT'); $standby->stop });
    $standby->await_output(qr/standing by/);
    $round->primary->crash;
    $round->within(patience, sub { $sleeper->is_frozen }) or return $round->lacks_primary('a primary in the end');

    $standby->await_output(qr/watching|cannot tell/);
    $round->await_decision(4);
    my $said = length $sleeper->stderr;
    $sleeper->signal('CONT');
    $round->within(3, sub { !$sleeper->is_running || substr($sleeper->stderr, $said) =~ /standing by/ });

    # The operator keeps the manager that knows the latest promotion.
    my $has_promoted = $standby->stderr =~ /was replaced by/;
    $sleeper->slay if $has_promoted;
    $standby->stop;
    if ($has_promoted) {
        push $round->records->@*, $stage->new_records;
        $box->state_dir->remove_tree({ safe => 0 });
        run_or_die('cp', '-a', $home->child($box->state_dir->basename), $box->state_dir);
        $stage->start_monitor;
    }
    return $round->await_successor;
}

sub break_hook ($round, $command) {
    my $trouble = $round->stage->hook_trouble;
    my $failure = $round->pick('exit 1', 'exit 1', 'exec sleep 60');
    $trouble->spew(qq{case "\$*" in *--command=$command*) $failure;; esac\n});
    return $round->afterwards(sub { $trouble->remove });
}

# An address that cannot be withdrawn stops a failover; one that cannot be published does not.
sub hook_fails_in_failover ($round) {
    my $command = $round->pick(qw(stop start));
    break_hook($round, $command);
    $round->primary->crash;
    return $round->await_decision || $round->lacks_primary if $command eq 'stop';
    $round->await_successor or return;
    return $round->within(5, sub { $round->verdicts });
}

sub hook_fails_in_switch ($round) {
    break_hook($round, $round->pick(qw(stop start)));
    $round->box->regent('switch', '--yes');
    return $round->await_writes(5);
}

# A switch is over in some tens of milliseconds.
sub during_switch ($round, $mishap) {
    my $switch = $round->box->start_regent('switch', '--yes');
    $round->within(patience, sub { $round->stage->news =~ /\] lock / || !$switch->is_running });
    sleep rand 0.1;
    $mishap->($round);
    return $switch->finish;
}

sub kill_switch_winner ($round) {
    my $winner  = $round->replica;
    my $monitor = $round->stage->replace_monitor(fault => 'STOP,' . $round->pick(qw(catch_up promote open)));
    $round->afterwards(sub { $monitor->signal('CONT') });
    my $switch = $round->box->start_regent('switch', '--yes', '--to', "$winner");
    $round->within(patience, sub { $monitor->is_frozen }) or die 'the switch did not get that far: ' . $switch->output;
    $round->mark(spoilt => $winner) if !$round->stage->gtid;
    $winner->crash;
    my $death = time;
    $monitor->signal('CONT');
    my $is_served = sub {
        grep { $_->{sent} > $death } $round->writer->acks;
    };
    $round->within(patience, $is_served) or $round->lacks_primary('a primary in the end');
    return $switch->finish;
}

# It fails over once and ends. Like MHA, it leaves semi-sync and the old primary to people.
sub masterha_manager ($round) {
    my ($stage, $box) = ($round->stage, $round->box);
    $stage->monitor->stop;
    $_->remove for $box->state_dir->parent->children(qr/\.failover\.(?:complete|error)\z/);
    my $manager = $stage->adopt($box->command('masterha_manager', '--conf', $box->config));
    $round->afterwards(sub { $manager->stop; $stage->start_monitor });
    $manager->await_output(qr/Ping\(SELECT\) succeeded/);
    $round->await_writes;

    $round->unprotect($_) for $round->replicas;
    rand() < 0.5 ? $round->primary->crash : $round->lab->cut_power($round->primary);
    return $round->await_successor && $manager->finish;
}

1;
