package Regent::Node::Client;

use v5.26;
use warnings;
use experimental 'signatures';

# Runs SQL through the host's own command-line client. The account travels on a pipe, never in arguments.

use Fcntl 'F_SETFD';
use File::Spec;
use IO::Select;
use List::Util qw(first max);
use POSIX '_exit';
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime);
use Regent::Util::Error 'fail';

my %UNESCAPED = (n => "\n", t => "\t", 0 => "\0");

sub find_program (@directories) {
    my @paths = map { ("$_/mariadb", "$_/mysql") } grep { defined } @directories, File::Spec->path;
    return (first { -f && -x } @paths) // fail(refused => 'found no mysql or mariadb client; set client_bindir');
}

# $options are lines of a [client] group (host, port, user, password and so on), and `include`, an option file to
# read first. The statement starts at once.
sub new ($class, $program, $options, $sql) { return $class->spawn($program, $options, undef, "--execute=$sql") }

sub spawn ($class, $program, $options, $input, @flags) {
    pipe my $account_out, my $account_in or fail(refused => "pipe: $!");
    pipe my $output,      my $client_out or fail(refused => "pipe: $!");
    my %options = %$options;
    my $include = delete $options{include};

    # Without TLS, Oracle's client needs this for caching_sha2_password. Older ones only warn of it.
    $options{'loose-get-server-public-key'} = 1 if $program =~ m{/mysql\z};
    print {$account_in} $include ? "!include $include\n" : (), "[client]\n",
        map { _option_line($_, $options{$_}) } sort keys %options;
    close $account_in;

    my $pid = fork // fail(refused => "fork: $!");
    if (!$pid) {
        fcntl $account_out, F_SETFD, 0;
        ($input ? open STDIN, '<&', $input : open STDIN, '<', File::Spec->devnull) or _exit(127);
        open STDOUT, '>&', $client_out or _exit(127);
        open STDERR, '>&', $client_out or _exit(127);
        exec $program, '--defaults-file=/dev/fd/' . fileno $account_out, '--batch', '--force', @flags
            or _exit(127);
    }
    return bless { pid => $pid, output => $output, text => '' }, $class;
}

# The rows, as hashes, or nothing (see `problem`) if the client failed or had not finished at the deadline.
sub rows_by ($self, $deadline) {
    my $ended;
    while (!$ended && IO::Select->new($self->{output})->can_read(max 0, $deadline - clock_gettime(CLOCK_MONOTONIC))) {
        $ended = !sysread $self->{output}, $self->{text}, 65_536, length $self->{text};
    }
    kill KILL => $self->{pid} if !$ended;
    waitpid $self->{pid}, 0;
    return $? || $self->{text} =~ /^ERROR \d+/m ? () : parse_rows($self->{text});
}

sub parse_rows ($text) {

    my ($names, @rows) = map { [map { s/\\(.)/$UNESCAPED{$1} \/\/ $1/ger } split /\t/, $_, -1] }
        grep { !/\A(?:\S+: )?(?:\[?warning|deprecated)/i } split /\n/, $text;
    return [map { my %row; @row{@$names} = @$_; \%row } @rows];
}

sub rows ($self, $seconds) {
    return $self->rows_by(clock_gettime(CLOCK_MONOTONIC) + $seconds) // fail(sql => $self->problem);
}

sub problem ($self) {
    my $text = $self->{text} =~ s/^.*loose-get-server-public-key.*\n//mr;
    return $text =~ s/\s+\z//r || 'no answer in time';
}

sub _option_line ($name, $value) {
    return if !defined $value;
    return qq{$name="} . $value =~ s/([\\"])/\\$1/gr . qq{"\n};
}

1;
