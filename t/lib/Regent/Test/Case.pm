package Regent::Test::Case;

use v5.26;
use warnings;
use experimental 'signatures';

# For tests that play one failure through, and look only at commands, their JSON, the servers and the hooks' calls.
# The environment variable ONLY is a pattern that selects scenarios by name.

use Exporter 'import';
use List::Util qw(first max);
use Test::More;
use Time::HiRes qw(sleep time);
use Regent::Test;
use Regent::Test::Lab ();

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(
    scenario cluster lab_cluster watched_cluster others status_of codes_in lose_host keep_away forget_server
    await_rounds await_uptime await_promotion await_writable holds_for is_refused is_replaced obey
);
## use critic

use constant LOG_LINES => 40;

my @BOXES;

# A subtest that may die without ending the file, and that shows the end of Regent's logs if it fails.
sub scenario ($name, $code) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    return Test::More->builder->skip('not selected by ONLY') if $name !~ ($ENV{ONLY} // qr//);
    my $play = sub {
        my $error = eval { $code->(); 1 } ? undef : $@;
        my ($cause, @details) = split /\n/, $error // '';
        fail "it came to an early end: $cause" if $error;
        diag $_ for @details;
        _show_logs($_) for Test::More->builder->is_passing ? () : @BOXES;
    };
    my $passed = subtest $name => $play;
    $_->stop for splice @BOXES;
    return $passed;
}

sub _show_logs ($box) {
    for my $log (grep { length } $box->logs) {
        my @lines = split /^/, $log;
        diag '-' x 20, "\n", @lines[max(0, @lines - LOG_LINES) .. $#lines];
    }
    return;
}

sub cluster (%options) {

    # In a lab's namespace, loopback is down until there has been a lab.
    Regent::Test::Lab->new if $ENV{REGENT_IN_LAB};
    push @BOXES, sandbox(%options);
    return $BOXES[-1];
}

sub lab_cluster (%options) {
    needs('root, iproute2 and nftables', $ENV{REGENT_IN_LAB});
    my %settings = (failure_timeout => 2, lock_timeout => 4, ($options{settings} // {})->%*);
    return cluster(%options, lab => Regent::Test::Lab->new, settings => \%settings);
}

# Returns the sandbox, a monitor that knows it, the primary and the replicas.
sub watched_cluster (%options) {
    my $box     = cluster(gtid => 1, %options);
    my $monitor = $box->monitor;
    my ($primary, @replicas) = $box->databases;
    insert_rows($primary, 5);
    $box->await_replicas($primary, @replicas);
    await_uptime($primary);
    await_rounds($primary, 2);
    return ($box, $monitor, $primary, @replicas);
}

sub others ($box, @but) {
    my %is_out = map { $_ => 1 } @but;
    return grep { !$is_out{$_} } $box->databases;
}

sub status_of ($box) { return $box->regent('status', '--json')->json }

sub codes_in ($list) {
    return join ' ', map { $_->{code} } ($list // [])->@*;
}

# Runs the first command that $text names, or the first that matches, and expects it to work.
sub obey ($box, $text, $which = qr//) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my $named = (first { /\A$which/ } $text =~ /'regent ([^']+)'/g)
        // die "no command like $which is named in: $text\n";
    my $command = $box->regent(split(' ', $named), { input => "yes\n" });
    like $command->exit_code, qr/\A(?:0|10)\z/, "'regent $named' is named, and works" or diag $command->output;
    return $command;
}

sub lose_host ($database) {
    $database->host->stop_sshd;
    return $database->crash;
}

# Takes a server out of the config, and leaves it running.
sub forget_server ($box, $database) {
    my $name = $database->name;
    return $box->config->edit(sub { s/^\[$name\]\n(?:.+\n)*//m or die "no section $name\n" });
}

# Runs $meanwhile with Regent paused or stopped, and returns the monitor that is in charge afterwards.
sub keep_away ($box, $monitor, $how, $meanwhile) {
    if ($how eq 'stopped') {
        $monitor->stop;
        $meanwhile->();
        return $box->start_regent('monitor');
    }
    is $box->regent('pause')->exit_code, 0, 'Regent is paused';
    $meanwhile->();
    is $box->regent('resume')->exit_code, 0, 'and resumed';
    return $monitor;
}

# Until a monitor has read the server several times more: it has seen what there is to see, and could have acted.
sub await_rounds ($database, $count = 5) {
    my $reads = sub {
        my @counters = $database->rows(q{SHOW GLOBAL STATUS LIKE 'Com\_show\_%\_status'});
        return max map { $_->{Value} } grep { $_->{Variable_name} =~ /show_(?:slave|replica)_status/ } @counters;
    };
    my $goal = $reads->() + $count;
    return wait_until "the monitor has read $database $count times more", sub { $reads->() >= $goal };
}

# A restart is told by a start time in whole seconds.
sub await_uptime ($database) {
    return wait_until "$database has run for a while", sub { $database->value(q{SHOW STATUS LIKE 'Uptime'}) >= 2 };
}

sub _promotion ($box) {
    return first { $_->{opened} } $box->history('failover');
}

sub await_promotion ($box) {
    return wait_until 'a failover has opened its winner', sub { _promotion($box) };
}

sub await_writable (@databases) {
    my $writable = sub {
        first { $_->is_writable } @databases;
    };
    return wait_until "one of @databases is writable", $writable;
}

# For what must not happen, where nothing shows that the moment for it has passed.
sub holds_for ($seconds, $condition) {
    my $end = time + $seconds;
    while (time < $end) {
        return 0 if !$condition->();
        sleep 0.05;
    }
    return 1;
}

# The monitor refuses the failover. %expected: saying (a pattern), code, closed (the servers that stay read-only).
# It dies if there was a failover, since the rest of the scenario then means nothing.
sub is_refused ($box, $monitor, %expected) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my $saying = $expected{saying} // qr/no failover (?!.*paused)/;
    wait_until "the monitor says $saying", sub { $monitor->output =~ $saying || _promotion($box) };
    if (my $record = _promotion($box)) {
        my $fences = join ' ', map { $_->{name} } $record->{fences}->@*;
        die "$record->{winner} was promoted, with the fences ($fences) and the verdict $record->{verdict}{name}\n";
    }
    if ($expected{code}) {
        my @reasons = (status_of($box)->@{qw(blockers host_loss_blockers)}, map { $_->{refusals} } $box->history);
        like join(' ', map { codes_in($_) } @reasons), qr/\b$expected{code}\b/, "it is refused for $expected{code}";
    }
    ok !$_->is_writable, "$_ stays read-only" for $expected{closed}->@*;
    return;
}

# A failover makes one of the survivors the primary of the others. %expected is for is_intact. Returns the record.
sub is_replaced ($box, $old, $survivors, %expected) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my $record   = await_promotion($box);
    my $winner   = $box->database($record->{winner});
    my @replicas = grep { $_ ne $winner } @$survivors;
    is_intact($box, %expected, primaries => [$old, $winner], replicas => \@replicas);
    return $record;
}

1;
