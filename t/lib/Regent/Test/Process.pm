package Regent::Test::Process;

use v5.26;
use warnings;
use experimental 'signatures';

# A Regent command, running or finished.

use Cpanel::JSON::XS 'decode_json';
use Path::Tiny 'path';
use POSIX 'WNOHANG';
use Regent::Test::Util qw(checkout spawn wait_until);

# %options: input, env, prefix, fault (see Regent::Test::Fault), tree (another version's, to run instead of this).
sub start ($class, $directory, $command, %options) {
    state $count = 0;
    my ($program, @arguments) = @$command;
    my $self =
        bless { owner => $$, map { $_ => path($directory, "command-" . ++$count . ".$_")->touch } qw(in out err) },
        $class;
    $self->{in}->spew($options{input} // '');
    my $tree   = $options{tree} // checkout();
    my @fault  = $options{fault} ? ("-I$tree/lib", "-I$tree/t/lib", "-MRegent::Test::Fault=$options{fault}") : ();
    my $driver = $ENV{REGENT_DRIVER} // '';    # the directory of another DBD::mysql: see xt/drivers.t
    $self->{pid} = spawn(
        [($options{prefix} // [])->@*, $program =~ m{/} ? $program : ($^X, @fault, "$tree/bin/$program"), @arguments],
        stdin  => $self->{in},
        stdout => $self->{out},
        log    => $self->{err},
        env    => { PERL5LIB => $driver, PERL5OPT => '', TMPDIR => "$directory", ($options{env} // {})->%* },
    );
    return $self;
}

sub pid    ($self) { return $self->{pid} }
sub stdout ($self) { return $self->{out}->slurp }
sub stderr ($self) { return $self->{err}->slurp }
sub output ($self) { return $self->stdout . $self->stderr }

sub json ($self) {
    return eval { decode_json($self->finish->stdout) } // die 'no JSON in: ' . $self->output;
}

sub is_running ($self) {
    $self->{status} = $? if !defined $self->{status} && waitpid $self->{pid}, WNOHANG;
    return !defined $self->{status};
}

sub is_frozen ($self) { return path("/proc/$self->{pid}/stat")->slurp =~ /\) T / }

sub finish ($self, $seconds = 120) {
    eval {
        wait_until 'the command ends', sub { !$self->is_running }, $seconds;
    } or die $@ . $self->output;
    return $self;
}

sub exit_code ($self) { return $self->finish->{status} & 127 ? -1 : $self->{status} >> 8 }

sub signal ($self, $name) {
    kill $name => $self->{pid} if $self->is_running;
    return $self;
}

sub stop ($self) { return $self->signal('TERM')->finish }
sub slay ($self) { return $self->signal('KILL')->finish }

# Waits for output that comes after what an earlier call matched.
sub await_output ($self, $pattern, $seconds = 60) {
    my $found = sub { substr($self->output, $self->{seen} // 0) =~ $pattern and $self->{seen} += $+[0] };
    eval { wait_until "the output matches $pattern", $found, $seconds } or die $@ . $self->output;
    return $self;
}

sub DESTROY ($self) {
    local ($?, $@) = ($?, $@);
    return $$ == $self->{owner} && $self->{pid} && $self->signal('KILL');
}

1;
