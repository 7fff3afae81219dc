package Regent::Compat::StatusFile;

use v5.26;
use warnings;
use experimental 'signatures';

# MHA's APP.master_status.health: "pid TAB code:WORD TAB master:host", with no newline.

use Fcntl qw(LOCK_EX O_CREAT O_NOFOLLOW O_WRONLY);
use Path::Tiny 'path';
use Regent::Util::Error 'fail';

use Class::Tiny qw(directory app);

my %WORD = (
    0  => 'PING_OK',
    2  => 'NOT_RUNNING',
    10 => 'INITIALIZING_MONITOR',
    20 => 'PING_FAILING',
    21 => 'PING_FAILED',
    30 => 'RETRYING_MONITOR',
    31 => 'CONFIG_ERROR',
    32 => 'TIMESTAMP_OLD',
    50 => 'FAILOVER_RUNNING',
    51 => 'FAILOVER_ERROR',
);

sub word ($code) { return $WORD{$code} && "$code:$WORD{$code}" }

sub file ($self) { return $self->directory . '/' . $self->app . '.master_status.health' }

sub write_state ($self, $code, $host = undef) {
    $self->{host} = $host // $self->{host};
    sysopen my $handle, $self->file, O_WRONLY | O_CREAT | O_NOFOLLOW, oct 644 or return;
    flock $handle, LOCK_EX;
    truncate $handle, 0;
    print {$handle} join "\t", $$, word($code), $self->{host} ? "master:$self->{host}" : ();
    $self->{is_own} = 1;
    return close $handle;
}

sub remove ($self) { return delete $self->{is_own} && unlink $self->file }

# A pid is believed only if it is that of a manager.
sub read_state ($self) {
    my $text = eval { path($self->file)->slurp_raw } // return { code => 2 };
    my ($pid, $code, $host) = $text =~ /\A(\d+)\t(\d+):\w+(?:\tmaster:(\S*))?/
        or fail(usage => $self->file . ' is not a status file');
    fail(usage => $self->file . " has the unknown state $code") if !word($code);
    return { code => 2 } if !is_manager($pid);
    return { pid => $pid, code => $code, host => $host // '', age => time - (stat $self->file)[9] };
}

sub is_manager ($pid) {
    return (eval { path("/proc/$pid/cmdline")->slurp_raw } // '') =~ /masterha_/;
}

1;
