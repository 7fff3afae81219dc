package Regent::Test::Takeover;

use v5.26;
use warnings;
use experimental 'signatures';

# Scenarios in which one manager is suspended or killed after a step of an operation, and another takes over.

use Exporter 'import';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rival;

our @EXPORT_OK = qw(
    sleepy_cluster attach_by_hand await_frozen switch_to wakes_harmlessly
    suspended_in_failover suspended_in_switch killed_in
);

my @HOOKS  = qw(master_ip_failover_script master_ip_online_change_script);
my $CHANGE = qr/\tSET GLOBAL\b|\t(?:CHANGE|START|STOP|RESET) (?:MASTER|SLAVE|ALL)\b|\tFLUSH TABLES\b/;

# The locks of a suspended manager lapse soon, and so does the write lock of its switch.
sub sleepy_cluster (%settings) {
    my $box =
        cluster(gtid => 1, settings => { lock_timeout => 2, hook_timeout => 2, failover_cooldown => 0, %settings });
    insert_rows(($box->databases)[0], 5);
    return $box->write_config(repl_password => $box->repl_password, map { $box->hook($_) } @HOOKS);
}

sub await_frozen ($manager) {
    return wait_until 'the manager is suspended', sub { $manager->is_frozen };
}

# Asks again until whatever was in the way has gone.
sub switch_to ($manager, $winner) {
    my $has_switched = sub {
        return 1 if $winner->is_writable;
        my $switch = $manager->regent('switch', '--yes', '--to', $winner->name);
        die $switch->output if $switch->exit_code;
        return 1;
    };
    wait_until "the successor has switched to $winner", $has_switched;
    return $manager->await_replicas($winner, others($manager, $winner));
}

sub attach_by_hand ($box, $crashed, $primary) {
    $crashed->start->sql('SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos');
    return $box->attach($crashed, $primary);
}

sub _statement_log ($database) { return $database->directory->child('statements.log') }

sub _changes_on ($database) {
    my @changes = grep { $_ =~ $CHANGE } _statement_log($database)->lines({ chomp => 1 });
    return map { $database->name . ': ' . s/.*\t//r } @changes;
}

sub _address_calls ($box) {
    my @calls = grep { !/--command=status/ } map { "@$_" } $box->hook_calls;
    return map { join ' ', /\A\S+|--command=\w+|--\w+_master_port=\d+/g } @calls;
}

# The sleeper has had its chance once it has exited, stands by, or has watched for a while.
# $primary is the one that its successor has left.
sub wakes_harmlessly ($box, $sleeper, $primary, $successor = undef) {
    my @replicas = others($box, $primary);
    $_->sql("SET GLOBAL general_log_file = '${\ _statement_log($_)}'", 'SET GLOBAL general_log = 1')
        for $box->databases;
    my $called = () = _address_calls($box);
    my $said   = length $sleeper->stderr;

    $sleeper->signal('CONT');
    my $has_settled = sub {
        return 1                                                if !$sleeper->is_running;
        return substr($sleeper->stderr, $said) =~ /standing by/ if $successor;
        return 10 <= grep { /\tSHOW (?:ALL )?SLAVES? .*STATUS/ } _statement_log($primary)->lines;
    };
    my $settled = eval { wait_until 'the sleeper has settled', $has_settled };
    ok $settled, 'the sleeper exits, stands by, or watches again';

    my @calls = _address_calls($box);
    is join('; ', map { _changes_on($_) } $box->databases), '', 'it changes no server';
    is join('; ', @calls[$called .. $#calls]),              '', 'and calls no hook';
    return is_intact($box, primaries => [$primary], replicas => \@replicas, rows => 5);
}

# The successor fails over and later switches back, so that all is again as the sleeper's journal has it.
sub suspended_in_failover ($step, $then) {
    return scenario "suspended: in a failover, after $step; the successor $then" => sub {
        my $box = sleepy_cluster();
        my ($old, @replicas) = $box->databases;
        my $sleeper   = $box->monitor(fault => "STOP,$step");
        my $rival     = Regent::Test::Rival->of($box);
        my $successor = $rival->standby;
        await_uptime($old);
        $old->crash;
        await_frozen($sleeper);

        $successor->await_output(qr/watching/);
        my $winner = await_writable(@replicas);
        $box->await_replicas($winner, others($box, $old, $winner));
        $successor->stop;
        attach_by_hand($box, $old, $winner);
        $successor = $rival->start_regent('monitor')->await_output(qr/watching/);
        switch_to($rival, $old);
        $successor->stop if $then eq 'exits';
        wakes_harmlessly($box, $sleeper, $old, $then eq 'stays' && $successor);
    };
}

# The successor switches to the third server, and perhaps on to the first again.
sub suspended_in_switch ($step, $who, $then) {
    return scenario "suspended: a $who in a switch, after $step; the successor $then" => sub {
        my $box = sleepy_cluster();
        my ($old, $new, $third) = $box->databases;
        my %fault   = (fault => "STOP,$step");
        my $monitor = $who eq 'monitor' && $box->monitor(%fault);
        my $rival   = Regent::Test::Rival->of($box);

        # Only a manager that knew the cluster before can tell that the winner of half a switch is the primary.
        my $successor = $step =~ /open|retire/ && $rival->standby;
        my $switch    = $box->start_regent('switch', '--yes', '--to', $new->name, $monitor ? () : \%fault);
        my $sleeper   = $monitor || $switch;
        await_frozen($sleeper);

        ($successor ||= $rival->start_regent('monitor'))->await_output(qr/watching/);
        my @route = ($third, $then eq 'comes back' ? $old : ());
        switch_to($rival, $_) for @route;
        $successor->stop;
        wakes_harmlessly($box, $sleeper, $route[-1]);
    };
}

# A standby with a workdir of its own has neither the journal nor the memory of the first.
sub killed_in ($kind, $step, %options) {
    my $setup = ($options{software} // 'mariadb') . ', gtid=' . ($options{gtid} // 1);
    return scenario "standby: $setup, the first manager is killed in a $kind, after $step" => sub {
        my $box = cluster(gtid => 1, semisync => 1, %options);
        my ($old, $new, $third) = $box->databases;
        my $first   = $box->monitor(fault => "KILL,$step");
        my $rival   = Regent::Test::Rival->of($box);
        my $standby = $rival->standby;
        my $writer  = $box->writers_everywhere(pause => 0.02);
        $writer->await_acks(5, $old);
        $kind eq 'switch' ? $box->regent('switch', '--yes', '--to', $new->name) : $old->crash;
        is $first->exit_code, -1, 'the first manager is dead';

        my @living = $kind eq 'switch' ? $box->databases : ($new, $third);
        $standby->await_output(qr/watching/);
        my $primary  = await_writable(@living);
        my @replicas = grep { $_ ne $primary } @living;
        is_intact($box, writer => $writer, primaries => [$old, $primary eq $old ? () : $primary], replicas => []);
        await_rounds($primary);
        is $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_status'}), 'ON', 'the primary has semi-sync on';
        is_intact($box, primaries => [$primary], replicas => \@replicas);
    };
}

1;
